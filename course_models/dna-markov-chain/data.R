# Table 5 of Luoma (2014). A row is the earlier base and a column the later one: A, C, G, T.
pairs <- matrix(c(
  185,  74,  86, 171,
  101,  41,   6, 115,
   69,  45,  34,  78,
  161, 103, 100, 202
), nrow = 4, byrow = TRUE)
