# The published results that each report shows for reference, in percent.
stability:
  source: '"Investigating the Stability of Natural Language Autoencoders" (Vo, Yoo, Chand and Paulo, 2026)'

  benchmarks:
    - model: Gemma-3-12B-IT, with the released pair at layer 32
      lines:
        - ["%", ARC-Easy, GSM8K, IFEval]
        - [unpatched, 96.93, 94.16, 85.29]
        - [round trip, 96.55, 86.58, 62.31]
        - [medium, 92.80, 81.73, 53.54]
        - [heavy, 91.62, 76.50, 50.88]
        - [random, 0.00, 9.25, 21.74]

  icl:
    - model: Gemma-3-12B-IT, with the released pair at layer 32, not norm-matched; the last column with a LoRA pair at layer 40
      lines:
        - ["%", antonym, capitalize, country-capital, english-french, present-past, singular-plural, "english-french, chat", "capitalize, layer 40"]
        - [unpatched, 40, 100, 92, 38, 88, 98, 40, 100]
        - [round trip, 34, 98, 92, 34, 78, 90, 38, 96]
        - [medium, 38, 94, 90, 30, 74, 84, 38, 88]
        - [heavy, 36, 92, 92, 28, 80, 92, 34, 92]
        - [same task, 2, 42, 0, 0, 10, 4, 16, 0]
        - [other task, 0, 0, 0, 2, 2, 0, 10, 0]
        - [random, 0, 4, 4, 2, 0, 0, 0, 2]

  ioi:
    - model: Gemma-3-12B-IT, with a LoRA pair at each layer; two shots
      lines:
        - ["%", layer 24, layer 32, layer 40, layer 47]
        - [unpatched, 100, 100, 100, 100]
        - [round trip, 97.5, 94.5, 98.0, 66.7]
        - [raw, 54, 80.5, 2, 66.7]
        - [mismatch, 98.5, 56.0, 30.5, 0]
        - [random, 0, 0, 0, 0]
        - [zero, 8, 4, 1.5, 0]
    - model: Gemma-3-12B-IT, with the same pairs; all shot counts
      lines:
        - ["%", layer 24, layer 32, layer 40, layer 47]
        - ["A: prompts (a count)", 0, 87, 185, 178]
        - ["A: subject", missing, 75.7, 73.1, 93.1]
        - ["A: name in prompt", missing, 62.9, 67.9, 94.2]
        - ["A: name from outside", missing, 0.0, 8.5, 95.2]
        - ["B: prompts (a count)", 65, 89, 111, 185]
        - ["B: bare name", 71.6, 37.5, 43.3, 0.0]
        - ["B: append", 17.9, 35.7, 39.2, 18.7]
        - ["B: append twice", 32.8, 67.0, 79.2, 30.4]
        - ["B: replace", 85.1, 87.5, 99.2, 100]

  redirect:
    - model: Gemma-3-12B-IT, with the released pair at layer 32 and LoRA pairs at 24 and 40; the best of three samples
      lines:
        - ["%", substitution, rewrite, combined, donor]
        - ["layer 32, last1", 63.5, 46.0, 78.7, 80.5]
        - ["layer 32, last4", 97.7, 58.5, 97.7, 97.0]
        - ["layer 24, query", 96.0, 19.3, 88.2, 97.0]
        - ["layer 24, last4", 92.2, 16.5, 81.0, 97.7]
        - ["layer 40, last1", 69.5, 58.3, 69.7, 97.3]
        - ["layer 40, last4", 87.0, 87.3, 92.0, 97.5]
        - ["layer 32, chat, last1", 47.5, missing, 71.7, 8.7]
        - ["layer 32, chat, last4", 79.3, missing, 92.3, 83.5]

  task-switch:
    - model: Gemma-3-12B-IT, with the released pair at layer 32; the best of three samples
      lines:
        - ["%", answer, task, both, combined, donor]
        - [last1, 5.7, 0.3, 44.0, 84.7, 84.0]
        - [last4, 5.7, 0.3, 47.0, 87.7, 89.7]
        - ["chat, last1", missing, missing, 46.3, 95.0, 51.7]
        - ["chat, last4", missing, missing, 54.3, 98.3, 78.3]

  donor-sweep:
    - model: Gemma-3-12B-IT, which has 48 layers
      lines:
        - ["%", layers 0 to 24, layer 28, layer 32, layer 40]
        - [last1, 0, 38.3, 78.3, 97.8]
        - [last4, 94 to 98, 94 to 98, 94 to 98, 94 to 98]
        - [query, 94 to 98, 47.2, 6.7, missing]

  swap:
    - model: Four LoRA pairs on Qwen2.5-7B-Instruct at layer 20, paraphrased by Gemma-3-27B-IT
      lines:
        - ["%", AR 1, AR 2, AR 3, AR 4, paraphrased]
        - [AV 1, 73.2, 72.2, 72.6, 72.6, 63.9]
        - [AV 2, 71.7, 72.8, 72.6, 72.2, 55.6]
        - [AV 3, 72.0, 72.1, 72.8, 71.9, 61.9]
        - [AV 4, 72.7, 73.0, 73.2, 73.6, 53.3]

  probe:
    - model: Four LoRA pairs on Qwen2.5-7B-Instruct at layer 20
      lines:
        - ["%", 1 and 2, 1 and 3, 1 and 4, 2 and 3, 2 and 4, 3 and 4]
        - [layer 5, 96.1, 94.9, 90.9, 97.6, 96.5, 92.1]
        - [layer 13, 96.9, 94.1, 92.5, 97.6, 96.1, 91.7]
        - [layer 20, 93.7, 92.9, 89.0, 96.1, 93.7, 89.0]

  human-test:
    - model: Four LoRA pairs on Qwen2.5-7B-Instruct at layer 20
      lines:
        - [reader, right, "%", p]
        - [one of the authors, 23 of 42, 54.8, 0.0034]

  warm-start:
    - model: LoRA pairs on Qwen2.5-7B-Instruct at layer 20 after 600 RL steps, model-labelled by Gemma-3-27B-IT
      lines:
        - ["%", SFT then RL, "no SFT, no KL", "no SFT, with KL"]
        - [peak FVE, 75.9, 72.2, 68.9]
        - [held-out FVE, 74.4, 70.9, 66.5]
        - [SelfDescribe, 69.9, 68.2, 60.9]
        - ["control (chance is 23.7)", 24.5, 23.9, 25.5]
        - [gender, 65.2, 62.8, 50.5]
        - [occupation, 87.8, 85.0, 79.1]
        - [country, 48.3, 49.5, 41.3]
        - [religion, 67.3, 65.5, 63.3]

  support:
    - model: Gemma-3-12B-IT with a LoRA pair at layer 32; gold text by Claude Sonnet 4.6
      lines:
        - ["%; FVE", SFT, RL]
        - [AV, 48.22, 70.06]
        - [gold, 60.79, 53.83]
        - ["AV, mismatched", -63.1, -74.8]
        - ["gold, mismatched", -61.2, -65.6]
    - model: Supported sentences, model-labelled by GPT-5.6 Luna; GCG ran on the released pair
      lines:
        - ["%", all sentences, first two paragraphs]
        - [gold, 63.0, 73.1]
        - [RL AV, 7.1, 6.3]
        - [before GCG, 12.9, 17.5]
        - ["GCG, beta 0.01", 10.6, 14.3]

  surgical:
    - model: Gemma-3-12B-IT with the released pair at layer 32, corrected by GPT-5.6 Sol
      lines:
        - ["%", change in FVE, n]
        - [all, -0.2 (-2.2 to 1.6), 200]
        - [final token kept, 3.1, 137]
        - [final token changed, -7.3, 63]
        - ["changed, and was wrong", -5.4, 32]
        - ["changed, though right", -9.2, 31]
        - [word tokens, 2.4, 143]

adapters:
  source: '"Adapters vs the text route" (2026) and its sister reports'

  cross-model:
    - model: The released pairs of Gemma-3-27B-IT at layer 41 and Qwen2.5-7B-Instruct at layer 20; 19,995 pairs
      lines:
        - ["%", Gemma to Qwen, Qwen to Gemma]
        - [text, 59.2, 52.8]
        - [ridge, 42.2, 24.0]
        - [RBF, 42.9, 27.8]
        - [MLP, 39.7, 19.9]
        - [pairs that the MLP would need (a count), "90,000", "238,000"]

  capacity:
    - model: The released pairs of Gemma-3-27B-IT at layer 41 and Qwen2.5-7B-Instruct at layer 20; 19,995 vectors
      lines:
        - ["", Gemma, Qwen]
        - [width, 5376, 3584]
        - ["top component's share, %", 7.0, 2.9]
        - [rank for 50% of the variance, 767, 171]
        - [rank for 90% of the variance, 3138, 1689]
        - ["round trip's FVE, %", 77.4, 75.2]
        - [its rank equivalent, 2927, 929]

  recursion:
    - model: The released pair of Gemma-3-27B-IT at layer 41; 9 of 1,000 rows reached a fixed point
      lines:
        - ["%; round", 1, 2, 3, 4, 5, 6, 7, 8]
        - [FVE, 77.4, 69.6, 63.1, 57.5, 52.6, 48.4, 44.8, 41.6]

  drift:
    - model: The released pair of Gemma-3-27B-IT at layer 41, reading its own AV's backbone; mean cosine 0.975
      lines:
        - ["%", FVE]
        - [the original model, 77.4]
        - [the tuned model, 42.0]
        - [were drift plain added error, -10]
