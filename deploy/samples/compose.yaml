name: rollmq-sample
services:
  redis:
    image: redis:7.2
    command:
    - redis-server
    - /keys/redis.conf
    - --dir
    - /keys
    user: ${ROLLMQ_UID:-1000}
    init: true
    read_only: true
    tmpfs:
    - /tmp
    cap_drop:
    - ALL
    secrets:
    - source: redis.conf
      target: /keys/redis.conf
    - source: redis.pem
      target: /keys/redis.pem
    restart: on-failure
    stop_grace_period: 60s
    healthcheck:
      test:
      - CMD
      - bash
      - -c
      - ': </dev/tcp/127.0.0.1/6379'
      interval: 20s
      start_period: 5m
    deploy:
      resources:
        limits:
          cpus: '1'
          memory: 2048M
  broker:
    image: rollmq-worker
    command:
    - rollmq
    - broker
    - --run=sample
    - --connect-timeout=300
    - --redis=rediss://redis:6379
    - --keys=/keys/broker.key
    - --bind=0.0.0.0:5555
    - --advertise=broker:5555
    user: ${ROLLMQ_UID:-1000}
    init: true
    read_only: true
    tmpfs:
    - /tmp
    cap_drop:
    - ALL
    secrets:
    - source: broker.key
      target: /keys/broker.key
    restart: on-failure
    stop_grace_period: 60s
    healthcheck:
      test:
      - CMD
      - bash
      - -c
      - ': </dev/tcp/127.0.0.1/5555'
      interval: 20s
      start_period: 5m
    deploy:
      resources:
        limits:
          cpus: '1'
          memory: 2048M
  worker:
    image: rollmq-worker
    command:
    - rollmq
    - worker
    - CartPole-v1
    - --procs=1
    - --run=sample
    - --connect-timeout=300
    - --redis=rediss://redis:6379
    - --keys=/keys/worker.key
    - --heartbeat=/tmp/heartbeat
    user: ${ROLLMQ_UID:-1000}
    init: true
    read_only: true
    tmpfs:
    - /tmp
    cap_drop:
    - ALL
    secrets:
    - source: worker.key
      target: /keys/worker.key
    restart: on-failure
    stop_grace_period: 60s
    healthcheck:
      test:
      - CMD
      - sh
      - -c
      - find /tmp/heartbeat -mmin -1 | grep -q .
      interval: 20s
      start_period: 5m
    deploy:
      resources:
        limits:
          cpus: '1'
          memory: 1152M
      replicas: 2
  learner:
    image: rollmq-learner
    command:
    - rollmq
    - train
    - CartPole-v1
    - --envs=32
    - --lag=1
    - --steps=200000
    - --workers=0
    - --resume
    - --json
    - --run=sample
    - --connect-timeout=300
    - --redis=rediss://redis:6379
    - --keys=/keys/learner.key
    - --heartbeat=/tmp/heartbeat
    - --out=/runs/rollmq-sample
    user: ${ROLLMQ_UID:-1000}
    init: true
    read_only: true
    tmpfs:
    - /tmp
    cap_drop:
    - ALL
    secrets:
    - source: learner.key
      target: /keys/learner.key
    restart: on-failure:20
    stop_grace_period: 60s
    healthcheck:
      test:
      - CMD
      - sh
      - -c
      - find /tmp/heartbeat -mmin -1 | grep -q .
      interval: 20s
      start_period: 5m
    deploy:
      resources:
        limits:
          cpus: '2'
          memory: 8192M
    volumes:
    - runs:/runs
secrets:
  redis.conf:
    file: keys/redis.conf
  redis.pem:
    file: keys/redis.pem
  broker.key:
    file: keys/broker.key
  worker.key:
    file: keys/worker.key
  learner.key:
    file: keys/learner.key
volumes:
  runs: {}
