# pipewright in front of Redis: `docker compose up --build`, then `redis-cli -p 6379 ping`.
services:
  pipewright:
    build: ../..
    command: ["run", "--watch"]
    read_only: true
    cap_drop: [ALL]
    restart: unless-stopped
    ports:
      - "127.0.0.1:6379:6379"
      - "127.0.0.1:9100:9100"
    volumes:
      # The directory and not the file, or an editor's save by renaming would go unseen.
      - ./config:/etc/pipewright:ro
      # For spools, if you add any. Without a name, the volume would not be used again after `down`.
      - state:/var/lib/pipewright

  redis:
    image: redis:7

volumes:
  state:
