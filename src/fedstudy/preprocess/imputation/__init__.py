"""Multiple imputation by chained equations, fitted from sums, and the filling of gaps without the outcome."""
