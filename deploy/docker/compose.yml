# A balancer, three backends, Prometheus and Grafana. Every port is published on loopback only.
name: maglev

services:
  maglev:
    build: &image { context: ../.., dockerfile: deploy/docker/Dockerfile }
    # A folder, so that a reload sees a file that an editor has replaced.
    volumes: ["./maglev:/etc/maglev:ro", "state:/var/lib/maglev"]
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:9900:9900"]
    cap_drop: [ALL]
    stop_grace_period: 35s
    depends_on: [web]

  web:
    build: *image
    command: [test-backend, --listen, "0.0.0.0:8000"]
    init: true
    cap_drop: [ALL]
    healthcheck: { disable: true }
    deploy: { replicas: 3 }

  prometheus:
    image: prom/prometheus:v2.53.0
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:11.2.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/maglev.json
    volumes:
      - ./grafana-source.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./grafana-boards.yml:/etc/grafana/provisioning/dashboards/maglev.yml:ro
      - ../grafana:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  state:
