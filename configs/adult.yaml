data:
  table: adult
