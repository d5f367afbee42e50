data:
  table: bank
