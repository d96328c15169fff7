data {
  int N;
  int K;
  matrix[N, K] x;
  array[N] int y;
}
parameters {
  real alpha;
  vector[K] beta;
}
model {
  alpha ~ normal(0, 100);
  beta ~ normal(0, 100);
  y ~ bernoulli_logit_glm(x, alpha, beta);
}
