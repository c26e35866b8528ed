# Prompts for RL, from the easiest to the hardest, exported for verl.
#   mixprep mix examples/configs/easy_to_hard.yaml --out out/prompts
#   mixprep export out/prompts --for verl --out out/verl
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
system: Work it out step by step.

sources:
  - path: ../data/generations.jsonl
    recipe: prompt
    keep_columns: [answer, pass_rate]       # for the reward function
    where: pass_rate > 0 AND pass_rate < 1  # where all samples agree, there is nothing to learn
    order_by: pass_rate DESC
    holdout: 10%
