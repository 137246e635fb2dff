# Two replicas behind nginx, with Redis and Prometheus. docs/deploying.md tells how to start it.
name: fuzzyserve

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-replica: &replica
  <<: *confined
  build: ../..
  environment:
    FUZZYSERVE_REDIS_URL: redis://redis:6379
    FUZZYSERVE_REDIS_PASSWORD: &redis-password ${REDIS_PASSWORD:?set it in .env}
    FUZZYSERVE_ADMIN_TOKEN: ${FUZZYSERVE_ADMIN_TOKEN:?set it in .env}
    FUZZYSERVE_CLASSIFY_TOKEN: ${FUZZYSERVE_CLASSIFY_TOKEN:-}
    # Prometheus scrapes the replicas by name.
    FUZZYSERVE_ALLOWED_HOSTS: replica-1,replica-2,${FUZZYSERVE_ALLOWED_HOSTS:-}
    FUZZYSERVE_WORKERS: ${FUZZYSERVE_WORKERS:-1}
    FUZZYSERVE_LINGER_SECONDS: "2"
  networks: [front, store]
  stop_grace_period: 40s
  depends_on:
    redis: {condition: service_healthy}

services:
  replica-1:
    <<: *replica
    volumes: ["replica-1:/data"]
  replica-2:
    <<: *replica
    volumes: ["replica-2:/data"]

  redis:
    <<: *confined
    image: redis:8.2-alpine
    user: redis
    command:
      - redis-server
      - --requirepass
      - *redis-password
      - --appendonly
      - "yes"
      - --appendfsync
      - always
      - --maxmemory
      - ${REDIS_MAXMEMORY:-2gb}
      - --maxmemory-policy
      - noeviction
    environment:
      REDISCLI_AUTH: *redis-password
    volumes: ["redis:/data"]
    networks: [store]
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s
      start_period: 5m

  proxy:
    <<: *confined
    image: nginxinc/nginx-unprivileged:1.28-alpine
    ports: ["${LISTEN:-127.0.0.1:8000}:8080"]
    volumes: ["./nginx.conf:/etc/nginx/nginx.conf:ro"]
    tmpfs: [/tmp]
    networks: [front]
    stop_grace_period: 40s
    depends_on:
      replica-1: {condition: service_healthy}
      replica-2: {condition: service_healthy}

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    networks: [front]

networks:
  front:
  store:
    internal: true

volumes:
  replica-1:
  replica-2:
  redis:
  prometheus:
