# Lifetimes from slide 55 of Luoma (2014): the seven exact ones. Every one is below the limit, which
# so adds nothing.
limit <- 100
lifetime <- c(2.7, 3.7, 4, 4.7, 5.9, 6.6, 12.1)
outlived <- c(0, 0, 0, 0, 0, 0, 0)
