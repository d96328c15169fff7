data {
  int N;
  array[N] int county;
  vector[N] floor_measure;
  vector[N] y;
}
transformed data {
  int J = max(county);
}
parameters {
  real mu_a;
  real mu_b;
  real<lower=0> sigma_a;
  real<lower=0> sigma_b;
  real<lower=0> sigma_y;
  vector[J] a_offset;
  vector[J] b_offset;
}
transformed parameters {
  vector[J] a = mu_a + sigma_a * a_offset;
  vector[J] b = mu_b + sigma_b * b_offset;
}
model {
  mu_a ~ normal(0, 10);
  mu_b ~ normal(0, 10);
  sigma_a ~ std_normal();
  sigma_b ~ std_normal();
  sigma_y ~ std_normal();
  a_offset ~ std_normal();
  b_offset ~ std_normal();
  y ~ normal(a[county] + floor_measure .* b[county], sigma_y);
}
