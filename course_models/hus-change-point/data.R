# Cases of haemolytic uraemic syndrome in Birmingham, 1970 to 1989: Table 4 of Luoma (2014).
years <- 20
cases <- c(1, 5, 3, 2, 2, 1, 0, 0, 2, 1, 1, 7, 11, 4, 7, 10, 16, 16, 9, 15)
vague <- 0.01
