extends: recipe.yaml
model: Qwen/Qwen2.5-7B-Instruct
layer: 20
