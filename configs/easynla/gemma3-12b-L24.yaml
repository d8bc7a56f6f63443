extends: recipe.yaml
model: google/gemma-3-12b-it
layer: 24
