# A server, two workers and PostgreSQL. Set POSTGRES_PASSWORD, and run `docker compose up --build` in this folder.
name: backstay

x-backstay: &backstay
  build:
    context: ../..
    dockerfile: examples/deploy/Containerfile
  environment:
    BACKSTAY_STORE: postgresql://agents@database/agents?files=/data/files
    PGPASSWORD: ${POSTGRES_PASSWORD:?Choose a password for the database}
  volumes:
    - data:/data
  depends_on:
    database:
      condition: service_healthy
  init: true
  restart: unless-stopped

services:
  database:
    image: postgres:17
    environment:
      POSTGRES_USER: agents
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Choose a password for the database}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, because the server listens only on its socket while the image sets it up.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, agents]
      interval: 2s
      retries: 30
    restart: unless-stopped

  server:
    <<: *backstay
    command: [serve, --app, "shop:runtime", --host, 0.0.0.0, --port, "8000"]
    ports:
      - 127.0.0.1:8000:8000
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/v1/health')"]
      interval: 10s
    stop_grace_period: 20s

  worker:
    <<: *backstay
    command: [worker, --app, "shop:runtime", --grace, "30"]
    deploy:
      replicas: 2
    stop_grace_period: 40s

volumes:
  data:
  database:
