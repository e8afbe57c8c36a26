version: 1
keys:
  - name: search
    key: sk-search-hush
    priority: -1
  - name: évals de nuit
    key: 0123
    max_concurrent_requests: 16
    cache_group: research
