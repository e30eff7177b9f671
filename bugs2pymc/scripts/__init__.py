"""Command scripts of JAGS, OpenBUGS and WinBUGS, and the session of updates and monitors that they drive."""
