# promtool test rules alerts.test.yml
#
# Each alert is quiet at the first time, and at the second fires for just the series in trouble.
rule_files: [alerts.yml]

tests:
  - name: a balancer stops answering
    interval: 1m
    input_series:
      - { series: 'up{job="maglev", instance="lb1"}', values: 1 1 0x9 }
      - { series: 'up{job="node", instance="db"}', values: 0x11 }
    alert_rule_test:
      - { alertname: MaglevDown, eval_time: 2m }
      - alertname: MaglevDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: critical, job: maglev, instance: lb1 }
            exp_annotations: { summary: "lb1 does not answer scrapes" }

  - name: a service loses its last backend
    interval: 1m
    input_series:
      - { series: 'maglev_service_serving_backends{instance="lb1", service="web"}', values: 2 1 0x9 }
    alert_rule_test:
      - { alertname: MaglevServiceHasNoBackend, eval_time: 1m }
      - alertname: MaglevServiceHasNoBackend
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, instance: lb1, service: web }
            exp_annotations: { summary: "web refuses new flows on lb1" }

  - name: two backends are down, one of them drained
    interval: 1m
    input_series:
      - { series: 'maglev_backend_up{service="web", backend="a"}', values: 0x9 }
      - { series: 'maglev_backend_draining{service="web", backend="a"}', values: 0x9 }
      - { series: 'maglev_backend_up{service="web", backend="b"}', values: 0x9 }
      - { series: 'maglev_backend_draining{service="web", backend="b"}', values: 1x9 }
    alert_rule_test:
      - { alertname: MaglevBackendDown, eval_time: 4m }
      - alertname: MaglevBackendDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, service: web, backend: a }
            exp_annotations: { summary: "a of web fails its check" }

  - name: one backend flaps, and another restarts once
    interval: 1m
    input_series:
      - { series: 'maglev_backend_health_changes_total{service="web", backend="a"}', values: 0+1x10 }
      - { series: 'maglev_backend_health_changes_total{service="web", backend="b"}', values: 0 1 2x8 }
    alert_rule_test:
      - { alertname: MaglevBackendFlapping, eval_time: 2m }
      - alertname: MaglevBackendFlapping
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, service: web, backend: a }
            exp_annotations: { summary: "a of web keeps going down and up" }

  - name: balancers of one job differ for long
    interval: 1m
    input_series:
      - { series: 'maglev_service_table_fingerprint{job="maglev", instance="lb1", service="web"}', values: 7x20 }
      - { series: 'maglev_service_table_fingerprint{job="maglev", instance="lb2", service="web"}', values: 7 8 8 7 7 7 7 9x13 }
      - { series: 'maglev_service_table_fingerprint{job="maglev-west", instance="lb3", service="web"}', values: 5x20 }
    alert_rule_test:
      - { alertname: MaglevBalancersDisagree, eval_time: 6m }
      - alertname: MaglevBalancersDisagree
        eval_time: 13m
        exp_alerts:
          - exp_labels: { severity: warning, job: maglev, service: web }
            exp_annotations: { summary: "Balancers have different tables for web" }

  - name: a refused file is left in place
    interval: 1m
    input_series:
      - { series: 'maglev_last_reload_successful{instance="lb1"}', values: 1 0x9 }
    alert_rule_test:
      - { alertname: MaglevReloadRefused, eval_time: 3m }
      - alertname: MaglevReloadRefused
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: warning, instance: lb1 }
            exp_annotations: { summary: "lb1 refused its config file, and may not survive a restart" }

  - name: a fault on the host is not repaired
    interval: 1m
    input_series:
      - { series: 'maglev_faults{instance="lb1"}', values: 0 0 1x10 }
    alert_rule_test:
      - { alertname: MaglevHostFault, eval_time: 2m }
      - alertname: MaglevHostFault
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: warning, instance: lb1 }
            exp_annotations: { summary: "lb1 cannot repair its host: see maglev status" }

  - name: drops go on, some of them caused by strangers
    interval: 1m
    input_series:
      - { series: 'maglev_service_drops_total{instance="lb1", service="web", reason="out_of_ports"}', values: 0+600x15 }
      - { series: 'maglev_service_drops_total{instance="lb1", service="web", reason="not_allowed"}', values: 0+600x15 }
      - { series: 'maglev_drops_total{instance="lb1", reason="too_big"}', values: 0+600x15 }
      - { series: 'maglev_drops_total{instance="lb1", reason="unknown_flow"}', values: 0+600x15 }
      - { series: 'maglev_drops_total{instance="lb1", reason="no_service"}', values: 0+600x15 }
      - { series: 'maglev_drops_total{instance="lb1", reason="no_backend"}', values: 0+600x15 }
      - { series: 'maglev_service_drops_total{instance="lb1", service="db", reason="no_backend"}', values: 0+600x15 }
    alert_rule_test:
      - { alertname: MaglevDropping, eval_time: 3m }
      - alertname: MaglevDropping
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, instance: lb1, service: web, reason: out_of_ports }
            exp_annotations: { summary: "lb1 drops traffic: out_of_ports" }
          - exp_labels: { severity: warning, instance: lb1, service: db, reason: no_backend }
            exp_annotations: { summary: "lb1 drops traffic: no_backend" }
          - exp_labels: { severity: warning, instance: lb1, reason: too_big }
            exp_annotations: { summary: "lb1 drops traffic: too_big" }

  - name: the flow table fills
    interval: 1m
    input_series:
      - { series: 'maglev_flow_table_entries{instance="lb1"}', values: 700x7 900x9 }
      - { series: 'maglev_flow_table_capacity{instance="lb1"}', values: 1000x17 }
    alert_rule_test:
      - { alertname: MaglevFlowTableFilling, eval_time: 7m }
      - alertname: MaglevFlowTableFilling
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: lb1 }
            exp_annotations: { summary: "The flow table of lb1 is filling: raise flows under [packet]" }

  - name: descriptors run out
    interval: 1m
    input_series:
      - { series: 'maglev_process_open_fds{instance="lb1"}', values: 700x7 900x9 }
      - { series: 'maglev_process_max_fds{instance="lb1"}', values: 1000x17 }
    alert_rule_test:
      - { alertname: MaglevDescriptorsRunningOut, eval_time: 7m }
      - alertname: MaglevDescriptorsRunningOut
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: lb1 }
            exp_annotations: { summary: "lb1 is near its limit on open files" }
