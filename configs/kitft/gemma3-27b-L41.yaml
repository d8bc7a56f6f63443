extends: recipe.yaml
model: google/gemma-3-27b-it
layer: 41
av: {injection: {scale: 60000}}
rl: {steps: 6000}
