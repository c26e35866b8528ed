# Filter rows, remove evaluation questions and near-duplicates, and hold out a validation split.
#   mixprep mix examples/configs/clean.yaml --out out/clean
#   mixprep inspect out/clean --dropped
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct

decontaminate:
  - {name: quiz, path: clean_questions.jsonl}    # drops a row that holds over half of one question
dedup: near             # within and across sources; of two, the first stays
near_threshold: 0.8
holdout_rows: 10        # from each source
holdout_by: prompt      # rows with the same prompt stay on one side

sources:
  - {name: math, path: ../data/math.jsonl, where: "trained_length >= 20"}
  - {name: chats, path: ../data/chats.jsonl, where: "messages[-1].role = 'assistant'"}
  - {name: web, path: ../data/web.jsonl, min_length: 16}
