# From slide 13 of Luoma (2014), who credits the example to Rohatgi (2003).
asked <- 100
users <- 20
