extends: recipe.yaml
model: meta-llama/Llama-3.3-70B-Instruct
layer: 53
