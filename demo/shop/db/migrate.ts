import { db } from "../src/db.ts"

await db.query("CREATE TABLE IF NOT EXISTS cart (name text PRIMARY KEY, cents int NOT NULL, quantity int NOT NULL)")
