data {
  int N;
  real sigma1;
  vector[N] y;
}
parameters {
  real mu;
  real<lower=0> alpha0;
  real<lower=0, upper=1> alpha1;
  real<lower=0, upper=1 - alpha1> beta1;
}
model {
  vector[N] shocks = alpha0 + alpha1 * square(y - mu);
  vector[N] variances;
  variances[1] = square(sigma1);
  for (t in 2 : N) {
    variances[t] = fma(beta1, variances[t - 1], shocks[t - 1]);
  }
  y ~ normal(mu, sqrt(variances));
}
