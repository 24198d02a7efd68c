"""Reading and writing `.lamq` files."""
