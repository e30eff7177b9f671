# From slide 5 of Almeida (2016), after Wagenmakers (2007).
questions <- 12
correct <- 9
