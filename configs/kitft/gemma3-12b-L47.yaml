extends: recipe.yaml
model: google/gemma-3-12b-it
layer: 47
rl: {av_learning_rate: 1e-5, ar_learning_rate: 1e-5}
