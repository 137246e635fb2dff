# Like ../compose, with three Redis nodes and a Sentinel for each. See docs/deploying.md.
name: fuzzyserve-sentinel

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# Fixed addresses, because Sentinel stalls on the name of a stopped container.
x-addresses:
  - &redis-1 ${STORE_NETWORK:-10.213.0}.11
  - &redis-2 ${STORE_NETWORK:-10.213.0}.12
  - &redis-3 ${STORE_NETWORK:-10.213.0}.13
  - &sentinel-1 ${STORE_NETWORK:-10.213.0}.21
  - &sentinel-2 ${STORE_NETWORK:-10.213.0}.22
  - &sentinel-3 ${STORE_NETWORK:-10.213.0}.23

x-store-environment: &store-environment
  REDIS_PASSWORD: &redis-password ${REDIS_PASSWORD:?set it in .env}
  SENTINEL_PASSWORD: &sentinel-password ${SENTINEL_PASSWORD:?set it in .env}
  REDIS_MAXMEMORY: ${REDIS_MAXMEMORY:-2gb}
  REDIS_1: *redis-1
  REDIS_2: *redis-2
  REDIS_3: *redis-3
  SENTINEL_1: *sentinel-1
  SENTINEL_2: *sentinel-2
  SENTINEL_3: *sentinel-3

x-redis: &redis
  <<: *confined
  image: redis:8.2-alpine
  user: redis
  init: true
  environment: *store-environment
  entrypoint: [sh, /scripts/start-redis]
  healthcheck:
    test: [CMD-SHELL, 'REDISCLI_AUTH="$$REDIS_PASSWORD" redis-cli -h "$$HOSTNAME" ping | grep -q PONG']
    interval: 5s
    start_period: 5m

x-sentinel: &sentinel
  <<: *redis
  entrypoint: [sh, /scripts/start-sentinel]
  healthcheck:
    test:
      - CMD-SHELL
      - REDISCLI_AUTH="$$SENTINEL_PASSWORD" redis-cli -h "$$HOSTNAME" -p 26379 ping | grep -q PONG
    interval: 5s

x-replica: &replica
  <<: *confined
  build: ../..
  environment:
    FUZZYSERVE_REDIS_URL: "redis+sentinel://${STORE_NETWORK:-10.213.0}.21:26379,\
      ${STORE_NETWORK:-10.213.0}.22:26379,${STORE_NETWORK:-10.213.0}.23:26379/fuzzyserve"
    FUZZYSERVE_REDIS_PASSWORD: *redis-password
    FUZZYSERVE_REDIS_SENTINEL_PASSWORD: *sentinel-password
    FUZZYSERVE_ADMIN_TOKEN: ${FUZZYSERVE_ADMIN_TOKEN:?set it in .env}
    FUZZYSERVE_CLASSIFY_TOKEN: ${FUZZYSERVE_CLASSIFY_TOKEN:-}
    # Prometheus scrapes the replicas by name.
    FUZZYSERVE_ALLOWED_HOSTS: replica-1,replica-2,${FUZZYSERVE_ALLOWED_HOSTS:-}
    FUZZYSERVE_WORKERS: ${FUZZYSERVE_WORKERS:-1}
    FUZZYSERVE_LINGER_SECONDS: "2"
  networks: [front, store]
  stop_grace_period: 40s

services:
  replica-1:
    <<: *replica
    volumes: ["replica-1:/data"]
  replica-2:
    <<: *replica
    volumes: ["replica-2:/data"]

  redis-1:
    <<: *redis
    command: [*redis-1]
    networks: {store: {ipv4_address: *redis-1}}
    volumes: ["redis-1:/data", "./scripts:/scripts:ro"]
  redis-2:
    <<: *redis
    command: [*redis-2]
    networks: {store: {ipv4_address: *redis-2}}
    volumes: ["redis-2:/data", "./scripts:/scripts:ro"]
  redis-3:
    <<: *redis
    command: [*redis-3]
    networks: {store: {ipv4_address: *redis-3}}
    volumes: ["redis-3:/data", "./scripts:/scripts:ro"]

  sentinel-1:
    <<: *sentinel
    command: [*sentinel-1]
    networks: {store: {ipv4_address: *sentinel-1}}
    volumes: ["sentinel-1:/data", "./scripts:/scripts:ro"]
  sentinel-2:
    <<: *sentinel
    command: [*sentinel-2]
    networks: {store: {ipv4_address: *sentinel-2}}
    volumes: ["sentinel-2:/data", "./scripts:/scripts:ro"]
  sentinel-3:
    <<: *sentinel
    command: [*sentinel-3]
    networks: {store: {ipv4_address: *sentinel-3}}
    volumes: ["sentinel-3:/data", "./scripts:/scripts:ro"]

  proxy:
    extends: {file: ../compose/compose.yaml, service: proxy}
  prometheus:
    extends: {file: ../compose/compose.yaml, service: prometheus}

networks:
  front:
  store:
    internal: true
    ipam:
      config:
        - subnet: ${STORE_NETWORK:-10.213.0}.0/24
          ip_range: ${STORE_NETWORK:-10.213.0}.128/25

volumes:
  replica-1:
  replica-2:
  redis-1:
  redis-2:
  redis-3:
  sentinel-1:
  sentinel-2:
  sentinel-3:
  prometheus:
