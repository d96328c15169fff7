data {
  int N;
  vector[N] sigma;
  vector[N] y;
}
parameters {
  real mu;
  real<lower=0> tau;
  vector[N] standardised;
}
model {
  mu ~ normal(0, 5);
  tau ~ cauchy(0, 5);
  standardised ~ std_normal();
  y ~ normal(mu + tau * standardised, sigma);
}
generated quantities {
  vector[N] theta = mu + tau * standardised;
}
