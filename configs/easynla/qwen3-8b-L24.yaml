extends: recipe.yaml
model: Qwen/Qwen3-8B
layer: 24
