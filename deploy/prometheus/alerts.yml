groups:
  - name: maglev
    rules:
      - alert: MaglevDown
        expr: up{job=~"maglev.*"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"

      - alert: MaglevServiceHasNoBackend
        expr: maglev_service_serving_backends == 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.service }} refuses new flows on {{ $labels.instance }}"

      - alert: MaglevBackendDown
        # A drained backend is under repair.
        expr: maglev_backend_up == 0 unless maglev_backend_draining == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.backend }} of {{ $labels.service }} fails its check"

      - alert: MaglevBackendFlapping
        expr: increase(maglev_backend_health_changes_total[10m]) > 4
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.backend }} of {{ $labels.service }} keeps going down and up"

      - alert: MaglevBalancersDisagree
        expr: >
          max by (job, service) (maglev_service_table_fingerprint)
          != min by (job, service) (maglev_service_table_fingerprint)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Balancers have different tables for {{ $labels.service }}"

      - alert: MaglevReloadRefused
        expr: maglev_last_reload_successful == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refused its config file, and may not survive a restart"

      - alert: MaglevHostFault
        expr: maglev_faults > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot repair its host: see maglev status"

      - alert: MaglevDropping
        # Strangers cause the reasons that are left out. The total fires only where no service does.
        expr: >
          rate(maglev_service_drops_total{reason!~"not_allowed|unknown_flow"}[5m]) > 1
          or on (job, instance, reason)
          rate(maglev_drops_total{reason!~"not_allowed|no_service|unknown_flow"}[5m]) > 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} drops traffic: {{ $labels.reason }}"

      - alert: MaglevFlowTableFilling
        expr: maglev_flow_table_entries / maglev_flow_table_capacity > 0.8
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The flow table of {{ $labels.instance }} is filling: raise flows under [packet]"

      - alert: MaglevDescriptorsRunningOut
        expr: maglev_process_open_fds / maglev_process_max_fds > 0.8
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is near its limit on open files"
