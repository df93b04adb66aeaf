services:
  db:
    image: postgres:17-alpine
    environment:
      POSTGRES_PASSWORD: shop
    ports:
      - "127.0.0.1:5432:5432"
