data:
  table: communities
