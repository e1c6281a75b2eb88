"""Each regression, with its errors, penalties and corrections, against the R function that papers use for it."""

import numpy as np
import pandas as pd
import pytest
from follow_up import followed, survival_study
from r import r
from regressions import PREDICTORS, SLOPES, TERMS, assert_terms, fit, generated, terms
from studies import train

pytestmark = pytest.mark.slow
TIGHT = "control = glm.control(1e-14, 200)"
OFFSET = f"outcome ~ {PREDICTORS} + offset(log(years))"
FITS = {
    "logistic": f"glm(outcome == 'yes' ~ {PREDICTORS}, binomial, d, {TIGHT})",
    "linear": f"lm(outcome ~ {PREDICTORS}, d)",
    "poisson": f"glm({OFFSET}, poisson, d, {TIGHT})",
    "negative_binomial": f"MASS::glm.nb({OFFSET}, d, control = glm.control(1e-12, 200))",
    "ordinal": f"ordinal::clm(ordered(outcome, c('low', 'middle', 'high')) ~ {PREDICTORS}, data = d, gradTol = 1e-10)",
}
UNSCALED = {"preprocess": {"scale": "none"}}


@pytest.mark.parametrize("family", list(FITS))
def test_estimates_and_ordinary_and_robust_errors(tmp_path, family):
    table = generated(family)
    # An ordinal fit has no scores that the sandwich package can read, so they come from differences.
    robust = "sandwich::vcovCL(m, d$patient, type = 'HC1')"
    if family == "ordinal":
        robust = f"""{{
            x <- model.matrix(~ {PREDICTORS}, d)[, -1]; y <- match(d$outcome, c('low', 'middle', 'high'))
            logs <- function(b) {{
                cuts <- c(-Inf, b[1:2], Inf); linear <- x %*% b[-(1:2)]
                log(plogis(cuts[y + 1] - linear) - plogis(cuts[y] - linear))
            }}
            scores <- sapply(1:7, function(j) (logs(coef(m) + 1e-6 * (1:7 == j)) - logs(coef(m) - 1e-6 * (1:7 == j))))
            vcov(m) %*% crossprod(rowsum(scores / 2e-6, d$patient)) %*% vcov(m) * 65 / 64 * 259 / 253
        }}"""
    repeated = table.assign(patient=np.arange(260) // 4)
    script = f"""m <- {FITS[family]}
    list(b = coef(m), se = sqrt(diag(vcov(m))), robust = sqrt(diag({robust})), theta = c(m$theta, m$SE.theta))"""
    theirs, names = r(script, d=repeated), ["low|middle", "middle|high", *SLOPES] if family == "ordinal" else TERMS
    found = terms(fit(tmp_path / "once", family, table))
    assert_terms(found, theirs["b"], theirs["se"], names)
    assert_terms(terms(fit(tmp_path, family, repeated)), theirs["b"], theirs["robust"], names)
    if family == "negative_binomial":
        assert_terms(found, *theirs["theta"], ["theta"])


def test_elastic_nets_equal_glmnet(tmp_path):
    tables = {"logistic": generated("logistic"), "poisson": generated("poisson"), "cox": followed()}
    script = f"""
    net <- function(d, y, ...) as.vector(coef(glmnet::glmnet(model.matrix(~ {PREDICTORS}, d)[, -1], y, alpha = 0.6,
        lambda = 10 / nrow(d), standardize = FALSE, thresh = 1e-22, maxit = 1e7, ...)))
    glmnet::glmnet.control(mxitnr = 500, epsnr = 1e-14)
    list(logistic = net(logistic, logistic$outcome == 'yes', family = 'binomial'),
        poisson = net(poisson, poisson$outcome, family = 'poisson', offset = log(poisson$years)),
        cox = net(cox, survival::Surv(cox$time, cox$outcome), family = 'cox'))"""
    theirs, model = r(script, **tables), {"l1": 6, "l2": 4}
    for family in ("logistic", "poisson"):
        found = terms(fit(tmp_path / family, family, tables[family], model, **UNSCALED))
        assert_terms(found, theirs[family], rtol=1e-5)
    found = terms(train(survival_study(tmp_path, tables["cox"], model=model | {"baseline": "shared"}, **UNSCALED)))
    assert_terms(found, theirs["cox"], names=SLOPES, rtol=1e-5)
    assert 0 in theirs["cox"] and 0 in theirs["logistic"]


@pytest.mark.parametrize("family", ["logistic", "poisson", "negative_binomial"])
def test_firth_equals_brglm2_with_a_level_that_has_no_event(tmp_path, family):
    table = generated(family)
    table.loc[table["stage"] == "II", "outcome"] = "no" if family == "logistic" else 0
    found = terms(fit(tmp_path, family, table, {"firth": True}))
    theta = found["estimate"].get("theta", 1)
    formula, link = {
        "logistic": (f"outcome == 'yes' ~ {PREDICTORS}", "binomial"),
        "poisson": (OFFSET, "poisson"),
        "negative_binomial": (OFFSET, f"MASS::negative.binomial({theta})"),
    }[family]
    script = f"""m <- glm({formula}, {link}, d, method = brglm2::brglmFit, type = 'MPL_Jeffreys', epsilon = 1e-11)
    list(b = coef(m), se = sqrt(diag(vcov(m))))"""
    if family == "negative_binomial":
        # brglm2 would fit a second dispersion, so this solves Jeffreys' scores by adding to the counts.
        script = f"""x <- model.matrix(~ {PREDICTORS}, d); b <- rep(0, 6)
        for (turn in 1:300) {{
            mu <- as.vector(d$years * exp(x %*% b)); share <- 1 / (1 + mu / {theta})
            v <- solve(t(x) %*% (mu * share * x))
            b <- b + v %*% t(x) %*% (share * (d$outcome - mu + mu * share * rowSums(x %*% v * x) / 2)) / 2
        }}
        list(b = as.vector(b), se = sqrt(diag(v)), theta = MASS::theta.ml(d$outcome, mu, limit = 99, eps = 1e-10)[1])"""
    theirs = r(script, d=table)
    assert_terms(found, theirs["b"], theirs["se"])
    assert theta == pytest.approx(theirs.get("theta", 1))


def test_firth_levels_the_corrected_likelihood_of_ordered_classes_and_of_survival(tmp_path):
    graded, timed = generated("ordinal"), followed()
    graded.loc[graded["stage"] == "II", "outcome"], timed.loc[timed["stage"] == "II", "outcome"] = "low", 0
    ordinal = terms(fit(tmp_path / "ordinal", "ordinal", graded, {"firth": True}))
    cox = terms(train(survival_study(tmp_path, timed, model={"firth": True})))
    script = f"""
    library(survival)
    graded$outcome <- ordered(graded$outcome, c('low', 'middle', 'high'))
    ordered_at <- function(b) {{
        rho <- ordinal::clm(outcome ~ {PREDICTORS}, data = graded, doFit = FALSE)
        rho$par <- b
        loss <- rho$clm.nll(rho); rho$clm.grad(rho)
        determinant(rho$clm.hess(rho))$modulus / 2 - loss
    }}
    cox_at <- function(b) {{
        m <- coxph(Surv(time, outcome) ~ {PREDICTORS} + strata(hospital), timed, init = b, iter.max = 0)
        m$loglik[2] - determinant(m$var)$modulus / 2
    }}
    slopes <- function(f, at) sapply(seq_len(nrow(at)), function(j) {{
        nudge <- 1e-5 * at$std_error * (seq_len(nrow(at)) == j)
        (f(at$estimate + nudge) - f(at$estimate - nudge)) / 2e-5
    }})
    c(slopes(ordered_at, ordinal), slopes(cox_at, cox))"""
    fits = {"ordinal": ordinal.loc[["low|middle", "middle|high", *SLOPES]], "cox": cox.loc[SLOPES]}
    assert pd.concat(fits)["std_error"].notna().all()
    np.testing.assert_allclose(r(script, graded=graded, timed=timed, **fits), np.zeros(12), atol=1e-5)
