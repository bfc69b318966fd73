# A gateway, four simulated replicas, Valkey, Prometheus and Grafana. See docs/deploy.md.
#
#   docker compose up --build                  # no GPU needed
#   docker compose --profile gpu up --build    # and vLLM, which joins the same pool
name: hopwise

x-locked: &locked
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-after-secrets: &after-secrets
  secrets: {condition: service_completed_successfully}

# The gateway takes every address of this name for a replica.
x-replica: &replica
  default: {aliases: [replicas]}

services:
  secrets:
    <<: *locked
    image: valkey/valkey:9.1-alpine  # for its shell
    entrypoint: [sh, /make-secrets.sh, /run/hopwise]
    restart: "no"
    network_mode: none
    volumes:
      - ./config/compose/make-secrets.sh:/make-secrets.sh:ro
      - secrets:/run/hopwise

  gateway:
    <<: *locked
    build: .
    command: [serve, --config, /etc/hopwise/hopwise.toml]
    ports: ["127.0.0.1:8700:8700", "127.0.0.1:8701:8701"]
    # The folder and not the file, so that an edit is seen even if the editor replaces the file.
    volumes: ["./config/compose:/etc/hopwise:ro", "secrets:/run/hopwise:ro"]
    tmpfs: [/tmp]
    stop_grace_period: 70s  # longer than drain_timeout
    depends_on:
      <<: *after-secrets
      valkey: {condition: service_healthy}
      sim: {condition: service_started}

  sim:
    <<: *locked
    build: .
    command: [sim, --replicas, "1", --host, 0.0.0.0, --port, "8000", --per-request-metrics]
    networks: *replica
    deploy: {replicas: 4}

  vllm:
    profiles: [gpu]
    image: vllm/vllm-openai:${VLLM_TAG:-latest}
    command:
      - ${VLLM_MODEL:-Qwen/Qwen2.5-1.5B-Instruct}
      - --port=8000
      - --enable-prompt-tokens-details
    environment: [HF_TOKEN]
    networks: *replica
    shm_size: 8gb
    volumes: ["models:/root/.cache/huggingface"]
    restart: unless-stopped
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${VLLM_GPU:-0}"], capabilities: [gpu]}]

  valkey:
    <<: *locked
    image: valkey/valkey:9.1-alpine
    user: valkey
    # Nothing in it needs to outlast a restart.
    command: [valkey-server, --save, "", --maxmemory, 64mb]
    healthcheck: {test: [CMD, valkey-cli, ping], interval: 2s}

  prometheus:
    <<: *locked
    image: prom/prometheus:v3.5.0
    command: [--config.file=/config/compose/prometheus.yml, --storage.tsdb.path=/prometheus]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./config/compose/prometheus.yml:/config/compose/prometheus.yml:ro
      - ./config/prometheus:/config/prometheus:ro
      - secrets:/run/hopwise:ro
      - prometheus:/prometheus
    depends_on: *after-secrets

  grafana:
    <<: *locked
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/hopwise/grafana-password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /config/grafana/dashboards/hopwise.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./config/compose/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./config/compose/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./config/grafana/dashboards:/config/grafana/dashboards:ro
      - secrets:/run/hopwise:ro
      - grafana:/var/lib/grafana
    tmpfs: [/tmp]
    depends_on: *after-secrets

volumes:
  secrets:
  models:
  prometheus:
  grafana:
