# The functions of rjags and jagsUI that most analyses use, as a client of `bugs2pymc script`.
#
#   source(system("bugs2pymc r-client", intern = TRUE))    # in place of library(rjags) or library(jagsUI)
#
# Set options(bugs2pymc.command = "/path/to/bugs2pymc") if the command is not on R's PATH.

library(coda)

jags.model <- function(file, data = NULL, inits = NULL, n.chains = 1, n.adapt = 1000, quiet = FALSE) {
  model <- structure(new.env(), class = "bugs2pymc_model")
  model$code <- readLines(file, warn = FALSE)
  model$values <- .select_data(data, model$code)
  model$chain_count <- n.chains
  model$iteration <- n.adapt
  model$inits <- .list_inits(inits, n.chains)
  model$iter <- function() model$iteration
  model$nchain <- function() model$chain_count
  model$data <- function() model$values
  model$model <- function() model$code
  # Each call runs a new process, so each needs its own seed. The first comes from .RNG.seed, or from set.seed().
  seeds <- unlist(lapply(model$inits, `[[`, ".RNG.seed"))
  model$seed <- if (length(seeds)) sum(seeds * seq_along(seeds)) else sample.int(1e9, 1)
  .run_script(model, character(), function() NULL)  # reports errors in the model and the data now
  model
}

update.bugs2pymc_model <- function(object, n.iter = 1, ...) {
  object$iteration <- object$iteration + n.iter
  invisible(NULL)
}

adapt <- function(object, n.iter, ...) {
  update(object, n.iter)
  TRUE
}

load.module <- function(name, ...) invisible(NULL)  # an unknown distribution is reported by jags.model

coda.samples <- function(model, variable.names, n.iter, thin = 1, na.rm = TRUE, ...) {
  # rjags orders the variables by name, in the C locale.
  monitors <- sprintf("monitor %s, thin(%.0f)", sort(unique(variable.names), method = "radix"), thin)
  .sample_monitors(model, monitors, n.iter, "coda *", function() {
    labels <- scan("CODAindex.txt", list("", 0, 0), na.strings = "", quiet = TRUE)[[1]]  # read.coda needs 2 draws
    mcmc.list(lapply(sprintf("CODAchain%d.txt", seq_len(model$chain_count)), function(file) {
      draws <- matrix(scan(file, list(NULL, 0), quiet = TRUE)[[2]], ncol = length(labels), dimnames = list(NULL, labels))
      mcmc(draws, start = model$iteration + 1, thin = thin)
    }))
  })
}

dic.samples <- function(model, n.iter, thin = 1, type = c("pD", "popt"), ...) {
  type <- match.arg(type)
  nodes <- c("deviance", type)
  monitors <- sprintf("monitor %s, type(mean) thin(%.0f)", nodes, thin)
  .sample_monitors(model, monitors, n.iter, sprintf("coda %s, stem(%s)", nodes, nodes), function() {
    read_terms <- function(node) with(read.table(paste0(node, "table0.txt")), setNames(V2, V1))
    structure(list(deviance = read_terms("deviance"), penalty = read_terms(type), type = type), class = "dic")
  })
}

print.dic <- function(x, digits = 4, ...) {
  totals <- c(sum(x$deviance), sum(x$penalty), sum(x$deviance, x$penalty))
  writeLines(paste(c("Mean deviance: ", "penalty", "Penalized deviance:"), signif(totals, digits)))
  invisible(x)
}

diffdic <- function(dic1, dic2) {
  observations <- names(dic1$deviance)
  stopifnot(identical(dic1$type, dic2$type), setequal(observations, names(dic2$deviance)))
  structure(dic1$deviance + dic1$penalty - (dic2$deviance + dic2$penalty)[observations], class = "diffdic")
}

print.diffdic <- function(x, ...) {
  terms <- unclass(x)
  writeLines(paste(c("Difference:", "Sample standard error:"), signif(c(sum(terms), sqrt(length(terms)) * sd(terms)))))
  invisible(x)
}

jags <- function(data, inits = NULL, parameters.to.save, model.file, n.chains, n.adapt = NULL, n.iter, n.burnin = 0,
                 n.thin = 1, modules = NULL, factories = NULL, parallel = FALSE, n.cores = NULL, DIC = TRUE,
                 store.data = FALSE, codaOnly = FALSE, seed = NULL, bugs.format = FALSE, verbose = TRUE) {
  if (is.character(data) || (length(data) && is.null(names(data)))) data <- mget(unlist(data), parent.frame(), inherits = TRUE)
  if (!is.null(seed)) set.seed(seed)
  model <- jags.model(model.file, data, inits, n.chains, if (is.null(n.adapt)) 0 else n.adapt)
  update(model, n.burnin)
  parameters <- unique(c(parameters.to.save, if (DIC) "deviance"))
  # rjags records the first iteration of each thinning interval, so jagsUI drops the last one if it is incomplete.
  samples <- coda.samples(model, parameters, (n.iter - n.burnin) %/% n.thin * n.thin, n.thin)
  variables <- sub("\\[.*", "", varnames(samples))
  column_order <- order(match(variables, sub("\\[.*", "", parameters)))
  samples <- samples[, column_order, drop = FALSE]
  variables <- factor(variables[column_order], unique(variables[column_order]))
  draws <- as.matrix(samples)
  table <- .summarize_draws(samples, draws)
  split_rows <- function(values) lapply(split(setNames(values, rownames(table)), variables), .shape_elements)
  statistics <- lapply(setNames(colnames(table), sub("(.*)%", "q\\1", colnames(table))), function(column) {
    split_rows(if (column == "overlap0") table[, column] == 1 else table[, column])
  })
  sims <- lapply(split(colnames(draws), variables), function(labels) .shape_elements(draws[, labels, drop = FALSE]))
  result <- c(list(sims.list = sims), statistics, list(summary = table[!variables %in% codaOnly, , drop = FALSE]))
  if (DIC) {
    result$pD <- mean(sapply(samples, function(chain) var(chain[, "deviance"]))) / 2
    result$DIC <- result$mean$deviance + result$pD
  }
  information <- list(n.chains = n.chains, n.iter = n.iter, n.burnin = n.burnin, n.thin = n.thin, n.samples = nrow(draws))
  result <- c(result, list(samples = samples, model = model, parameters = parameters, mcmc.info = information))
  structure(c(result, if (store.data) list(data = data, inits = model$inits)), class = "bugs2pymc_fit")
}

print.bugs2pymc_fit <- function(x, digits = 3, ...) {
  print(round(x$summary, digits))
  if (!is.null(x$DIC)) cat("\npD = var(deviance) / 2 =", round(x$pD, 1), "and DIC =", round(x$DIC, digits), "\n")
  invisible(x)
}

# Returns the columns of jagsUI's summary. Rhat and n.eff are coda's.
.summarize_draws <- function(samples, draws) {
  diagnose <- function(estimate) vapply(seq_len(ncol(draws)), function(column) {
    if (isTRUE(sd(draws[, column]) > 0)) estimate(samples[, column]) else NA_real_
  }, 0)
  estimate_rhat <- function(chains) if (nchain(chains) > 1) gelman.diag(chains, autoburnin = FALSE)$psrf[1] else NA_real_
  quantiles <- t(apply(draws, 2, quantile, c(0.025, 0.25, 0.5, 0.75, 0.975), na.rm = TRUE))
  means <- colMeans(draws)
  cbind(mean = means, sd = apply(draws, 2, sd), quantiles, Rhat = diagnose(estimate_rhat),
        n.eff = round(diagnose(effectiveSize)), overlap0 = quantiles[, 1] <= 0 & quantiles[, 5] >= 0,
        f = ifelse(means >= 0, colMeans(draws >= 0), colMeans(draws < 0)))
}

# Arranges a vector, or the columns of a matrix of draws, by the indices in names such as "b[2,1]". Gaps are NA.
.shape_elements <- function(values) {
  labels <- if (is.matrix(values)) colnames(values) else names(values)
  if (length(labels) == 1) return(as.vector(values))
  indices <- do.call(rbind, lapply(strsplit(gsub(".*\\[|\\]", "", labels), ","), as.integer))
  if (is.matrix(values)) indices <- cbind(c(row(values)), indices[c(col(values)), ])
  replace(array(NA, apply(indices, 2, max)), indices, values)
}

# Returns the numeric data as a list. From an environment, takes only the names that occur in the model's code.
.select_data <- function(data, code) {
  if (is.environment(data)) {
    words <- unlist(strsplit(sub("#.*", "", code), "[^[:alnum:]._]+"))
    data <- Filter(Negate(is.function), mget(intersect(words, ls(data)), data))
  }
  if (length(data) && (is.null(names(data)) || !all(nzchar(names(data))))) stop("data must be a named list", call. = FALSE)
  lapply(Filter(length, as.list(data)), function(value) {
    if (is.data.frame(value)) value <- data.matrix(value)
    if (is.character(value) || is.list(value)) value else structure(as.numeric(value), dim = dim(value))
  })
}

.list_inits <- function(inits, chain_count) {
  if (is.function(inits)) {
    return(lapply(seq_len(chain_count), function(chain) if ("chain" %in% formalArgs(inits)) inits(chain = chain) else inits()))
  }
  if (!length(inits) || !is.null(names(inits))) return(rep(list(as.list(inits)), chain_count))
  if (length(inits) != chain_count) stop("inits has ", length(inits), " lists for ", chain_count, " chains", call. = FALSE)
  inits
}

.sample_monitors <- function(model, monitors, n.iter, output_commands, read_output) {
  commands <- c(sprintf("update %.0f", model$iteration), monitors, sprintf("update %.0f", n.iter), output_commands)
  result <- .run_script(model, commands, read_output)
  model$iteration <- model$iteration + n.iter
  result
}

# Compiles the model and runs `commands` in a temporary directory, then returns read_output() from there.
.run_script <- function(model, commands, read_output) {
  executable <- Sys.which(getOption("bugs2pymc.command", "bugs2pymc"))
  if (!nzchar(executable)) stop("bugs2pymc was not found: set options(bugs2pymc.command = )", call. = FALSE)
  executable <- file.path(normalizePath(dirname(executable)), basename(executable))
  dir.create(directory <- tempfile("bugs2pymc"))
  previous_directory <- setwd(directory)
  on.exit({
    setwd(previous_directory)
    unlink(directory, recursive = TRUE)
  })
  write_values <- function(values, file, command) {
    values <- .select_data(values[!startsWith(as.character(names(values)), ".RNG.")])
    if (!length(values)) return(NULL)
    dump(names(values), file, envir = list2env(values), control = c("showAttributes", "digits17"))
    sprintf(command, file)
  }
  writeLines(model$code, "model.bug")
  init_commands <- lapply(seq_len(model$chain_count), function(chain) {
    write_values(model$inits[[chain]], sprintf("inits%d.R", chain), sprintf("parameters in %%s, chain(%d)", chain))
  })
  writeLines(c("model in model.bug", write_values(model$values, "data.R", "data in %s"),
               sprintf("compile, nchains(%.0f)", model$chain_count), unlist(init_commands), "initialize", commands), "script")
  arguments <- c("script", "script", "--seed", sprintf("%.0f", abs(model$seed) + 1e9 * model$iteration))
  status <- system2(executable, arguments, stdout = FALSE, stderr = "messages")
  messages <- sub("^warning: (script:[0-9]+: )?", "", readLines("messages", warn = FALSE))
  if (!status %in% c(0, 3)) stop(paste(messages, collapse = "\n"), call. = FALSE)  # 3: failed convergence checks
  for (message in setdiff(messages, model$notes)) warning(message, call. = FALSE)
  if (!length(commands)) model$notes <- messages  # notes on the model and data are reported only once
  read_output()
}
