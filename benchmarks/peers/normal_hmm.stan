data {
  int<lower=1> K;
  int<lower=1> T;
  vector[T] y;
  real mu_mean;
  real<lower=0> mu_sd;
  real<lower=0> alpha;
  real<lower=0> beta;
}
parameters {
  array[K] simplex[K] transition;
  vector[K] mu;
  vector<lower=0>[K] variance;
}
transformed parameters {
  vector[K] sigma = sqrt(variance);
}
model {
  matrix[K, K] transition_matrix;
  matrix[K, T] log_emission;
  for (k in 1:K) {
    transition[k] ~ dirichlet(rep_vector(1.1, K));
    transition_matrix[k] = transition[k]';
    log_emission[k] = (-0.5 * square((y - mu[k]) / sigma[k]) - log(sigma[k]))';
  }
  mu ~ normal(mu_mean, mu_sd);
  variance ~ inv_gamma(alpha, beta);
  target += hmm_marginal(log_emission, transition_matrix, rep_vector(1.0 / K, K));
}
