extends: recipe.yaml
model: google/gemma-3-12b-it
layer: 32
av: {injection: {scale: 80000}}
rl: {av_learning_rate: 1e-5, ar_learning_rate: 1e-5}
