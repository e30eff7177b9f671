# Table 6 of Luoma (2014), after Racine et al. (1986).
log.dose <- c(-0.86, -0.3, -0.05, 0.73)
animals <- c(5, 5, 5, 5)
deaths <- c(0, 1, 3, 5)
