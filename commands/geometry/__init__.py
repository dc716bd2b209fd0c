"""Index arithmetic that commands and backends share: sliding windows and resampling positions."""
