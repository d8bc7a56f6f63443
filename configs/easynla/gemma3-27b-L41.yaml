extends: recipe.yaml
model: google/gemma-3-27b-it
layer: 41
