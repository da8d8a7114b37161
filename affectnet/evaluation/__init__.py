"""Result tables and their statistics: confidence intervals, paired tests, Shapley values and rater agreement."""
