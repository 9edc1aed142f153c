"""The estimators behind `nearkin.sklearn`: `index` and `predict`, with no storage."""
