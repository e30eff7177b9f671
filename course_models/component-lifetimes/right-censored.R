# Lifetimes from slide 55 of Luoma (2014): the seven exact ones, as if the study had ended at time
# 5.
limit <- 5
lifetime <- c(2.7, 3.7, 4, 4.7, NA, NA, NA)
outlived <- c(0, 0, 0, 0, 1, 1, 1)
