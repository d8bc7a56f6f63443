extends: recipe.yaml
model: meta-llama/Llama-3.3-70B-Instruct
layer: 53
av: {injection: {scale: 30}}
rl: {steps: 2424, av_learning_rate: 5e-6, ar_learning_rate: 5e-6}
