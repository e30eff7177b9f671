# Scheduled flights, 1976 to 1985: Table 2 of Luoma (2014), after the Statistical Abstract of the
# United States.
deaths <- c(734, 516, 754, 877, 814, 362, 764, 809, 223, 1066)
rate <- c(0.19, 0.12, 0.15, 0.16, 0.14, 0.06, 0.13, 0.13, 0.03, 0.15)
