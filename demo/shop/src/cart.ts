import { db } from "./db.ts"

export type Item = { name: string; cents: number; quantity: number }

export async function loadCart(): Promise<Item[]> {
  return (await db.query<Item>("SELECT name, cents, quantity FROM cart ORDER BY name")).rows
}

export function total(items: Item[]): number {
  return items.reduce((sum, item) => sum + item.cents * item.quantity, 0)
}
