# A mixprep config whose sources are entries of a LLaMA-Factory dataset_info.json.
sources:
  - {name: word_problems, dataset_info: dataset_info.json, weight: 2}
  - {name: small_talk, dataset_info: dataset_info.json, weight: 1}
