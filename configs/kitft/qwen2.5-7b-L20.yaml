extends: recipe.yaml
model: Qwen/Qwen2.5-7B-Instruct
layer: 20
av: {injection: {scale: 150}}
rl: {steps: 4200}
