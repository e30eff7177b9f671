# From slide 40 of Luoma (2014).
tosses <- 10
heads <- 4
