materialize: true
holdout: 0.25
sources:
- path: text
- path: answers
