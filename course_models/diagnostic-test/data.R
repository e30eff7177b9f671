# Invented for this project: the slides give no data.
prevalence <- 0.02
shift <- 2.5
threshold <- 1.8
positive <- 1
