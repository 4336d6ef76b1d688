# Alert rules for Prometheus. List this file under rule_files, and call the scrape job thadam.
groups:
  - name: thadam
    rules:
      - alert: ThadamDown
        expr: up{job="thadam"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The recorder on {{ $labels.instance }} does not answer."
      - alert: ThadamError
        expr: thadam_status_level == 2
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.part }} on {{ $labels.instance }} has an error; see thadam status."
      - alert: ThadamWarning
        expr: thadam_status_level == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.part }} on {{ $labels.instance }} warns; see thadam status."
      - alert: ThadamPaused
        expr: thadam_paused == 1
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "The recorder on {{ $labels.instance }} has been paused for an hour."
      - alert: ThadamTopicStopped
        expr: thadam_topic_stopped == 1 unless on (instance, job) thadam_paused == 1
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.topic }} on {{ $labels.instance }} has stopped."
      - alert: ThadamLosingMessages
        expr: >-
          increase(thadam_topic_dropped_messages_total[5m])
          + increase(thadam_topic_lost_messages_total[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.topic }} on {{ $labels.instance }} is losing messages."
      - alert: ThadamRuleBroken
        expr: thadam_rule_broken == 1
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} breaks the rule {{ $labels.rule }}."
      - alert: ThadamDiskFilling
        expr: thadam_disk_time_left_seconds < 24 * 3600
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has room for {{ $value | humanizeDuration }} more."
      - alert: ThadamUploadBehind
        expr: thadam_upload_backlog_age_seconds > 6 * 3600
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.sink }} on {{ $labels.instance }} is over six hours behind."
