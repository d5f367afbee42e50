data:
  table: adult-occupation
