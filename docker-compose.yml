# A sample stack: docker compose up --build --wait, then docker compose exec control millrace status.
# Its passwords are for trying things out. Production needs your own, and three brokers.
name: millrace

x-postgres: &postgres
  image: postgres:18.1-bookworm
  restart: unless-stopped
  healthcheck:
    # Over TCP, which opens only once the image has run its scripts.
    test: [CMD, pg_isready, --host, 127.0.0.1]
    interval: 2s
    retries: 60

x-millrace: &millrace
  image: millrace:0.1.0
  build: .
  pull_policy: never
  restart: unless-stopped
  depends_on:
    kafka: { condition: service_healthy }
    store: { condition: service_healthy }
    source: { condition: service_healthy }
    target: { condition: service_healthy }
  healthcheck:
    test: [CMD, curl, --fail, --silent, http://127.0.0.1:7480/readyz]
    interval: 2s
    retries: 60

x-millrace-environment: &millrace-environment
  MILLRACE_STORE: postgres://millrace:$${secret:store}@store:5432/millrace
  MILLRACE_SECRET_STORE: ${STORE_PASSWORD:-store-password}
  MILLRACE_QUEUE: kafka://kafka:9092
  MILLRACE_LISTEN: 0.0.0.0:7480
  MILLRACE_TOKEN: ${MILLRACE_TOKEN:-sample-token}

services:
  kafka:
    image: apache/kafka:4.3.1
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093,HOST://:9094
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092,HOST://127.0.0.1:9094
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,HOST:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    ports:
      - 127.0.0.1:9094:9094
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      test: [CMD, bash, -c, ": >/dev/tcp/127.0.0.1/9092"]
      interval: 2s
      retries: 60

  store:
    <<: *postgres
    environment:
      POSTGRES_USER: millrace
      POSTGRES_PASSWORD: ${STORE_PASSWORD:-store-password}
      POSTGRES_DB: millrace
    volumes:
      - store:/var/lib/postgresql

  source:
    <<: *postgres
    command: [postgres, -c, wal_level=logical]
    environment:
      POSTGRES_USER: shop
      POSTGRES_PASSWORD: ${SOURCE_PASSWORD:-source-password}
      POSTGRES_DB: shop
    volumes:
      - source:/var/lib/postgresql
      - ./deploy/shop.sql:/docker-entrypoint-initdb.d/shop.sql:ro

  target:
    <<: *postgres
    environment:
      POSTGRES_USER: shop
      POSTGRES_PASSWORD: ${TARGET_PASSWORD:-target-password}
      POSTGRES_DB: shop
    volumes:
      - target:/var/lib/postgresql

  capture:
    <<: *millrace
    command: [serve, capture]
    environment:
      <<: *millrace-environment
      MILLRACE_SECRET_SHOP: ${SOURCE_PASSWORD:-source-password}

  router:
    <<: *millrace
    command: [serve, router]
    environment: *millrace-environment

  apply:
    <<: *millrace
    command: [serve, apply]
    environment:
      <<: *millrace-environment
      MILLRACE_SECRET_REPLICA: ${TARGET_PASSWORD:-target-password}

  control:
    <<: *millrace
    command: [serve, control, -f, /etc/millrace/millrace.toml]
    environment: *millrace-environment
    ports:
      - 127.0.0.1:7480:7480
    volumes:
      - ./deploy/millrace.toml:/etc/millrace/millrace.toml:ro

volumes:
  kafka:
  store:
  source:
  target:
