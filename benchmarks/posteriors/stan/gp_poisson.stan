data {
  int N;
  array[N] real x;
  array[N] int y;
}
parameters {
  real<lower=0> rho;
  real<lower=0> alpha;
  vector[N] u;
}
transformed parameters {
  vector[N] f = cholesky_decompose(add_diag(gp_exp_quad_cov(x, alpha, rho), 1e-10)) * u;
}
model {
  rho ~ gamma(25, 4);
  alpha ~ normal(0, 2);
  u ~ std_normal();
  y ~ poisson_log(f);
}
